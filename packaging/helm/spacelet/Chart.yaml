apiVersion: v2
name: spacelet
description: One Spacelet server, which runs untrusted code in microVMs
version: 0.1.0
appVersion: 0.1.0
# The first with appArmorProfile.
kubeVersion: ">=1.30.0-0"
