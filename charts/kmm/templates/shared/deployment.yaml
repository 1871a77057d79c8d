{{- $controller := .Values.controller }}
{{- /* A proxy's address with a login goes into a Secret, unless the kubelet is to fill it in. */}}
{{- $logins := dict }}
{{- range $controller.env }}
{{- $value := toString .value }}
{{- if and (hasSuffix "_proxy" (lower .name)) (contains "@" $value) }}
{{- if not (contains "$(" (replace "$$" "" $value)) }}
{{- $_ := set $logins .name (replace "$$" "$" $value) }}
{{- end }}
{{- end }}
{{- end }}
{{- with $logins }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $.Values.namePrefix }}proxy
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "kmm.labels" $ | nindent 4 }}
data:
  {{- range $name, $value := . }}
  {{ $name | quote }}: {{ b64enc $value | quote }}
  {{- end }}
---
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Values.namePrefix }}controller
  namespace: {{ .Release.Namespace | quote }}
  labels:
    control-plane: controller
    {{- include "kmm.labels" . | nindent 4 }}
spec:
  replicas: {{ $controller.replicas }}
  selector:
    matchLabels: {{- include "kmm.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kmm.selector" . | nindent 8 }}
      annotations:
        # Evicted for a reboot, the manager might find no other node, and nobody would go on.
        kmm.node.kubernetes.io/skip-drain: ""
        checksum/config: {{ include "kmm.config" . | sha256sum | quote }}
        {{- with $logins }}
        # Enough to notice another password, and too little to confirm a guess.
        checksum/proxy: {{ toJson . | sha256sum | trunc 4 | quote }}
        {{- end }}
    spec:
      serviceAccountName: {{ .Values.namePrefix }}controller
      {{- with $controller.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      # Control-plane nodes seldom need a driver that the manager would have to load first.
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
        - {key: node-role.kubernetes.io/master, operator: Exists, effect: NoSchedule}
        # Only the manager lifts these. They are named, since a Pod that tolerates every taint is
        # scheduled back onto the node that is being drained.
        - {key: kmm.node.kubernetes.io/upgrading, operator: Exists, effect: NoSchedule}
        - {key: kmm.node.kubernetes.io/quarantined, operator: Exists, effect: NoSchedule}
        {{- range include "kmm.startupTaints" . | fromYamlArray }}
        - {key: {{ quote . }}, operator: Exists}
        {{- end }}
        {{- with $controller.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $controller.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $controller.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 1
              preference:
                matchExpressions:
                  - {key: node-role.kubernetes.io/control-plane, operator: Exists}
      {{- if gt (int $controller.replicas) 1 }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "kmm.selector" $ | nindent 14 }}
        {{- end }}
      {{- end }}
      containers:
        - name: manager
          image: {{ $controller.image | quote }}
          {{- with $controller.imagePullPolicy }}
          imagePullPolicy: {{ . }}
          {{- end }}
          {{- with index .Chart.Annotations "kmm.sigs.x-k8s.io/program" }}
          command: [python3, -m, {{ . }}]
          {{- end }}
          args: ["--config={{ $controller.managerConfig }}"]
          env:
            - name: OPERATOR_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            {{- with $controller.logLevel }}
            - name: KMM_LOG_LEVEL
              value: {{ . | quote }}
            {{- end }}
            {{- range $controller.env }}
            {{- if hasKey $logins .name }}
            - name: {{ .name | quote }}
              valueFrom:
                secretKeyRef: {name: {{ $.Values.namePrefix }}proxy, key: {{ .name | quote }}}
            {{- else }}
            {{- list . | toYaml | nindent 12 }}
            {{- end }}
            {{- end }}
            {{- if $controller.managed }}
            - name: KMM_MANAGED
              value: "1"
            {{- end }}
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: KMM_STARTUP_TAINTS
              value: {{ include "kmm.startupTaints" . | fromYamlArray | join " " | quote }}
            - name: RELATED_IMAGE_BUILD
              value: {{ $controller.buildImage | quote }}
            - name: RELATED_IMAGE_SIGN
              value: {{ $controller.signerImage | quote }}
            {{- with $controller.workerImage }}
            - name: RELATED_IMAGE_WORKER
              value: {{ . | quote }}
            {{- end }}
          {{- with include "kmm.metricsPort" . }}
          ports:
            - {name: https, containerPort: {{ . }}, protocol: TCP}
          {{- end }}
          {{- with include "kmm.probePort" . }}
          startupProbe:
            httpGet: {path: /healthz, port: {{ . }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: {{ . }}}
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: {{ . }}}
            periodSeconds: 10
            timeoutSeconds: 10
          {{- end }}
          resources: {{- toYaml $controller.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
{{- if gt (int $controller.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Values.namePrefix }}controller
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kmm.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kmm.selector" . | nindent 6 }}
{{- end }}
