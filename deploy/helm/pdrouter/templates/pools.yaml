{{- $pools := include "pdrouter.pools" . | fromJson }}
{{- include "pdrouter.check" $pools }}
{{- $port := include "pdrouter.port" . }}
{{- range $pool := $pools }}
{{- $engine := include (print "pdrouter.engine." $pool.engine) (dict "pool" $pool "root" $) | fromYaml }}
{{- $labels := printf "%s\npdrouter/pool: %q" (include "pdrouter.workerLabels" $) $pool.name }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-{{ $pool.name }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if eq $pool.autoscaling.kind "none" }}
  replicas: {{ $pool.replicas }}
  {{- else }}
  {{- /* Taking the field from a running pool would cut it to one pod. */}}
  {{- with lookup "apps/v1" "Deployment" $.Release.Namespace (print $.Release.Name "-" $pool.name) }}
  replicas: {{ .spec.replicas }}
  {{- end }}
  {{- end }}
  minReadySeconds: {{ $pool.rollout.minReadySeconds }}
  progressDeadlineSeconds: {{ add $pool.startupSeconds $pool.drainSeconds 600 }}
  strategy:
    rollingUpdate: {{ omit $pool.rollout "minReadySeconds" | toJson }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
        pdrouter/role: {{ $pool.role }}
        {{- with $pool.revisionLabel }}
        pdrouter/revision: {{ quote . }}
        {{- end }}
        {{- range $level, $place := $pool.topology }}
        topology.pdrouter/{{ $level }}: {{ $place | quote }}
        {{- end }}
      annotations: {{ toJson $pool.podAnnotations }}
    spec:
      serviceAccountName: {{ $.Release.Name }}-worker
      enableServiceLinks: false # A Service named vllm would set VLLM_PORT.
      terminationGracePeriodSeconds: {{ add $pool.drainSeconds 30 }}
      {{- $security := include "pdrouter.podSecurity" $ | fromYaml }}
      {{- if $pool.ipcLock }}
      {{- /* An added capability reaches only root's processes. */}}
      {{- $security = mergeOverwrite $security (dict "runAsNonRoot" false "runAsUser" 0) }}
      {{- end }}
      securityContext: {{ mergeOverwrite $security $pool.podSecurityContext | toJson }}
      imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
      nodeSelector: {{ toJson $pool.nodeSelector }}
      tolerations: {{ toJson $pool.tolerations }}
      affinity: {{ toJson $pool.affinity }}
      {{- with $pool.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      containers:
        - name: engine
          image: "{{ $pool.image.repository | default $engine.repository }}:{{ $pool.image.tag | default $engine.tag }}"
          command: {{ toJson $engine.command }}
          {{- $shared := list (print "--served-model-name=" $pool.servedModelName) (print "--host=" $.Values.listenAddress) (print "--port=" $port) }}
          {{- with $pool.revision }}{{ $shared = append $shared (print "--revision=" .) }}{{ end }}
          args: {{- concat $engine.args ($engine.keyArgs | default list) $shared $pool.extraArgs | toYaml | nindent 12 }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- $secrets := dict "HF_TOKEN" $.Values.keys.huggingFace $engine.keyVariable (include "pdrouter.workerKey" $ | fromJson) }}
            {{- with include "pdrouter.secretEnv" $secrets }}{{ trim . | nindent 12 }}{{ end }}
            {{- /* The user has no entry in the image's passwd file, and torch asks for its name. */}}
            {{- $env := dict "HOME" "/home/engine" "USER" "engine" "HF_HOME" "/models" }}
            {{- if and $pool.reservedCores (not (hasKey $engine.env "VLLM_CPU_NUM_OF_RESERVED_CPU")) }}
            {{- $threads := div (sub $pool.resources.cpu $pool.reservedCores) (mul $pool.tensorParallel $pool.dataParallel) }}
            {{- $_ := set $env "OMP_NUM_THREADS" (max 1 $threads) }}
            {{- end }}
            {{- $env = mergeOverwrite $env $engine.env $pool.env }}
            {{- with $engine.modulesPath }}
            {{- $_ := set $env "PYTHONPATH" (list $env.PYTHONPATH . | compact | join ":") }}
            {{- end }}
            {{- range $name, $value := $env }}
            {{- /* As JSON, a large number keeps its digits. */}}
            - {name: {{ quote $name }}, value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ $port }}}
          startupProbe:
            httpGet: {path: {{ $engine.healthPath }}, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div $pool.startupSeconds 5 }}
            terminationGracePeriodSeconds: 10
          readinessProbe:
            httpGet: {path: {{ $engine.readyPath }}, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: {{ $engine.healthPath }}, port: http}
            timeoutSeconds: 10
            failureThreshold: 12
            terminationGracePeriodSeconds: 10 # Or a hung engine is given the whole preStop sleep.
          # Gateways stop choosing a pod when it is deleted. In this time its streams end, and
          # decode workers read the KV that it holds.
          lifecycle:
            preStop: {sleep: {seconds: {{ $pool.drainSeconds }}}}
          resources:
            {{- $requests := deepCopy $pool.resources }}
            {{- if and $pool.modelStorage (not $pool.cacheClaim) }}{{ $_ := set $requests "ephemeral-storage" $pool.modelStorage }}{{ end }}
            requests: {{ toJson $requests }}
            limits: {{ toJson $pool.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              {{- if $pool.ipcLock }}
              add: [IPC_LOCK]
              {{- end }}
          volumeMounts:
            - {name: home, mountPath: /home/engine}
            - {name: models, mountPath: /models}
            - {name: shared-memory, mountPath: /dev/shm}
            {{- with $engine.modulesPath }}
            - {name: pdrouter-modules, mountPath: {{ . }}, readOnly: true}
            {{- end }}
            {{- range $pool.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: home, emptyDir: {}}
        {{- if $pool.cacheClaim }}
        - {name: models, persistentVolumeClaim: {claimName: {{ quote $pool.cacheClaim }}}}
        {{- else }}
        - {name: models, emptyDir: {}}
        {{- end }}
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ $pool.sharedMemory }}}}
        {{- if $engine.modulesPath }}
        - {name: pdrouter-modules, configMap: {name: {{ $.Release.Name }}-worker}}
        {{- end }}
        {{- range $pool.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $pool.name }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
