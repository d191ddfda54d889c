{{- $config := .Values.config | trimPrefix "\ufeff" | fromToml }}
{{- with $config.Error }}
{{- fail (print "config is not valid TOML: " .) }}
{{- end }}
{{- $scheme := hasKey $config "tls" | ternary "HTTPS" "HTTP" }}
{{- $repository := required "set image.repository to where you have pushed the image" .Values.image.repository }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "spacelet.labels" . | nindent 4 }}
spec:
  {{- if not (include "spacelet.scales" .) }}
  # Outside a cluster, a second server would answer 404 for the first one's sandboxes.
  replicas: {{ .Values.cluster.enabled | ternary .Values.cluster.replicas 1 | int }}
  {{- end }}
  serviceName: {{ .Release.Name }}
  selector:
    matchLabels: {{- include "spacelet.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "spacelet.labels" . | nindent 8 }}
      annotations:
        # The server reads its config only at start-up.
        checksum/config: {{ list .Values.config .Values.files | toJson | sha256sum | quote }}
    spec:
      automountServiceAccountToken: false
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      # They would add variables whose names start with SPACELET_.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ int .Values.gracePeriod }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "spacelet.labels" . | nindent 14 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # The default would change the modes of the files in users' volumes at each start.
        fsGroupChangePolicy: OnRootMismatch
        {{- if not (kindIs "invalid" .Values.kvm.group) }}
        supplementalGroups: [{{ int .Values.kvm.group }}]
        {{- end }}
      containers:
        - name: spacelet
          image: {{ print $repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
          args: [serve, --config, /etc/spacelet/spacelet.toml]
          envFrom:
            - secretRef: {name: {{ quote .Values.secret }}}
          env:
            # Named, so that the pod doesn't start without it. The server would write a new key to its log.
            - name: SPACELET_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.secret }}, key: SPACELET_API_KEY}
            {{- if .Values.cluster.enabled }}
            # Without these, each pod would be a server of its own.
            {{- range list "SPACELET_DATABASE" "SPACELET_BLOBS" }}
            - name: {{ . }}
              valueFrom:
                secretKeyRef: {name: {{ quote $.Values.secret }}, key: {{ . }}}
            {{- end }}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: SPACELET_CLUSTER_LISTEN, value: "$(POD_IP):7821"}
            {{- end }}
          ports:
            - {name: api, containerPort: 7820}
            {{- if .Values.cluster.enabled }}
            - {name: link, containerPort: 7821}
          lifecycle:
            # The service needs a moment to stop sending it clients.
            preStop:
              sleep: {seconds: 5}
            {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {{ include "spacelet.profile" .Values.seccompProfile }}
            appArmorProfile: {{ include "spacelet.profile" .Values.appArmorProfile }}
          resources:
            requests:
              cpu: {{ quote .Values.cpu }}
            limits:
              memory: {{ quote .Values.memory }}
              {{ quote .Values.kvm.resource }}: 1
          startupProbe:
            httpGet: {path: /healthz, port: api, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 300
          # A restart can lose the running sandboxes, so a busy server gets five minutes.
          livenessProbe:
            httpGet: {path: /healthz, port: api, scheme: {{ $scheme }}}
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 10
          readinessProbe:
            httpGet: {path: /readyz, port: api, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 20
          volumeMounts:
            - {name: state, mountPath: /var/lib/spacelet}
            - {name: config, mountPath: /etc/spacelet, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          secret: {secretName: {{ .Release.Name }}-config}
        - name: tmp
          emptyDir: {}
  # Parallel lets an upgrade replace a pod that never got ready.
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ quote .Values.storage.size }}
