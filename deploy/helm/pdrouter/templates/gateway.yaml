{{- include "pdrouter.checkAccess" . }}
{{- $gateway := .Values.gateway }}
{{- $port := include "pdrouter.port" . }}
{{- $processes := $gateway.processes | default 1 | int }}
{{- $recordKey := include "pdrouter.recordKey" . | fromJson }}
{{- $fleet := include "pdrouter.fleet" . }}
{{- /* A gateway is not ready until its pools have loaded their model. */}}
{{- $startupSeconds := add .Values.poolDefaults.startupSeconds 600 }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-gateway
  labels: {{- include "pdrouter.gatewayLabels" . | nindent 4 }}
data:
  fleet.yaml: | {{- $fleet | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-gateway
  labels: {{- include "pdrouter.gatewayLabels" . | nindent 4 }}
spec:
  replicas: {{ $gateway.replicas }}
  progressDeadlineSeconds: {{ $startupSeconds }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "pdrouter.gatewayLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "pdrouter.gatewayLabels" . | nindent 8 }}
      {{- $annotations := dict "pdrouter/fleet-checksum" (sha256sum $fleet) "prometheus.io/scrape" "true" "prometheus.io/port" $port }}
      annotations: {{- mergeOverwrite $annotations $gateway.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ .Release.Name }}-gateway
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $gateway.drainDelaySeconds $gateway.drainSeconds 10 }}
      securityContext: {{- include "pdrouter.podSecurity" . | nindent 8 }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson $gateway.nodeSelector }}
      tolerations: {{ toJson $gateway.tolerations }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "pdrouter.gatewayLabels" . | nindent 14 }}
      containers:
        - name: gateway
          image: {{ include "pdrouter.gatewayImage" . | quote }}
          command: [pdrouter, serve]
          args:
            - --config=/etc/pdrouter/fleet.yaml
            - {{ print "--host=" .Values.listenAddress | quote }}
            - --port={{ $port }}
            - --processes={{ $processes }}
            - --log-format=json
            - --access-log
            {{- if $recordKey }}
            - --record=/var/lib/pdrouter/traffic
            {{- end }}
          {{- $keys := .Values.keys }}
          {{- $env := include "pdrouter.secretEnv" (dict "PDROUTER_API_KEY" $keys.client "PDROUTER_ADMIN_KEY" $keys.admin "PDROUTER_RECORD_KEY" $recordKey "PDROUTER_WORKER_API_KEY" (include "pdrouter.workerKey" . | fromJson)) }}
          {{- $env = print $env (include "pdrouter.secretEnv" (include "pdrouter.tenants" . | fromJson).env) }}
          {{- with print $env (include "pdrouter.tracingEnv" ($gateway.tracing | default dict)) }}
          env: {{- trim . | nindent 12 }}
          {{- end }}
          ports:
            - {name: http, containerPort: {{ $port }}}
            - {name: link, containerPort: {{ include "pdrouter.linkPort" . }}}
          # Once it has been ready, a gateway stays in the Service with no worker. Otherwise all
          # would leave at once, and with them the 503, the dashboard and /admin.
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: {{ div $startupSeconds 2 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
            terminationGracePeriodSeconds: 10 # A hung gateway drains nothing.
          {{- $requests := dict "cpu" $processes "memory" (printf "%dMi" (mul 512 $processes)) }}
          {{- $resources := dict "requests" $requests "limits" (dict "memory" (printf "%dGi" (mul 4 $processes))) }}
          resources: {{ mergeOverwrite $resources ($gateway.resources | default dict) | toJson }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: fleet, mountPath: /etc/pdrouter, readOnly: true}
            - {name: link, mountPath: {{ include "pdrouter.linkFolder" . }}, readOnly: true}
            - {name: sockets, mountPath: /tmp}
            - {name: drains, mountPath: /var/lib/pdrouter} # The image's XDG_STATE_HOME has it.
            {{- if $recordKey }}
            - {name: traffic, mountPath: /var/lib/pdrouter/traffic}
            {{- end }}
      volumes:
        {{- if $recordKey }}
        - name: traffic
          {{- with $gateway.record.claim }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {} # Passing a sizeLimit would get the pod evicted.
          {{- end }}
        {{- end }}
        - name: fleet
          configMap: {name: {{ .Release.Name }}-gateway}
        - name: link
          secret: {secretName: {{ include "pdrouter.linkSecret" . | quote }}, defaultMode: 288} # 0440
        - name: drains # Over a container's restart. A new pod hears of them from the others.
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        - name: sockets # Between a replica's processes.
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-gateway
  labels: {{- include "pdrouter.gatewayLabels" . | nindent 4 }}
  annotations: {{ toJson $gateway.service.annotations }}
spec:
  type: {{ $gateway.service.type }}
  selector: {{- include "pdrouter.gatewayLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ $gateway.service.port }}, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}-gateway
  labels: {{- include "pdrouter.gatewayLabels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "pdrouter.gatewayLabels" . | nindent 6 }}
