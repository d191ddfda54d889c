image:
  # Required: where you have pushed the image.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullSecrets: []

# The Secret whose entries become the server's environment variables. It must have SPACELET_API_KEY.
secret: spacelet

# Several servers, which share a PostgreSQL database and an S3 bucket. The Secret must then also have
# SPACELET_DATABASE and SPACELET_BLOBS, and any AWS_ variables.
cluster:
  enabled: false
  replicas: 2
  # With more than `replicas`, servers are added until their mean spacelet_utilization is `utilization`.
  # This needs an adapter that serves that metric as a custom metric of the pods.
  maxReplicas: 0
  utilization: 0.7
# For a cloud's credentials. It must exist already.
serviceAccountName: ""

# The text of the server's config file.
config: ""
# Files beside the config, such as policies, by name.
files: {}

kvm:
  # The resource through which a device plugin gives a pod /dev/kvm.
  resource: devices.kubevirt.io/kvm
  # The id of the nodes' group kvm, if only that group may open the device.
  group: null

# Profiles that are installed on the nodes. Without them the container is unconfined,
# since container runtimes' default profiles refuse the jail's namespaces and mounts.
seccompProfile: ""
appArmorProfile: ""

# The server admits VMs up to this much memory.
memory: 16Gi
# The CPUs that are reserved. The server may use more.
cpu: 2

storage:
  size: 100Gi
  className: ""

# Seconds in which a stopping server must save its sandboxes: to disk, and in a cluster to the bucket.
gracePeriod: 600

ingress:
  # With a domain, there is an ingress for it and for *.DOMAIN.
  domain: ""
  className: ""
  # A Secret with a certificate for both names. Required with a domain, since requests carry keys.
  tlsSecret: ""
  annotations: {}

nodeSelector:
  kubernetes.io/arch: amd64
tolerations: []
