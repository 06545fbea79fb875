{{- $socketDir := printf "%s/plugins/ublk-crypt" .Values.kubeletDir }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: ublk-crypt }
  template:
    metadata:
      labels: { app.kubernetes.io/name: ublk-crypt }
      annotations:
        kubectl.kubernetes.io/default-container: driver
        {{- with .Values.metricsPort }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ . | quote }}
        {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      # A volume's processes leave this pod for the node, so that they outlive it.
      hostPID: true
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: driver
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --endpoint=unix:///run/csi/socket
            - --node-id=$(NODE_NAME)
            - {{ printf "--data-dir=%s" .Values.dataDir | quote }}
            - --keep-free={{ int .Values.keepFreePercent }}
            - --max-inline-size={{ .Values.maxInlineSize }}
            - --kdf-memory={{ int .Values.kdfMemoryMiB }}
          {{- with .Values.metricsPort }}
            - {{ printf "--metrics-address=%s:%d" $.Values.metricsHost (int .) | quote }}
          ports:
            - { name: metrics, containerPort: {{ int . }} }
          {{- end }}
          env:
            - { name: NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
          securityContext: { privileged: true }
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - { name: socket, mountPath: /run/csi }
            - { name: dev, mountPath: /dev }
            - { name: modules, mountPath: /lib/modules, readOnly: true }
            - { name: data, mountPath: {{ .Values.dataDir | quote }} }
            - { name: runtime, mountPath: /run/ublk-crypt-csi, mountPropagation: Bidirectional }
            - { name: kubelet, mountPath: {{ .Values.kubeletDir | quote }}, mountPropagation: Bidirectional }
        - name: registrar
          image: {{ .Values.sidecars.registrar | quote }}
          args: [{{ printf "--kubelet-registration-path=%s/socket" $socketDir | quote }}]
          {{- include "ublk-crypt.sidecar" . | nindent 10 }}
            - { name: registration, mountPath: /registration }
        - name: provisioner
          image: {{ .Values.sidecars.provisioner | quote }}
          args:
            - --node-deployment
            - --strict-topology
            - --immediate-topology=false
            - --enable-capacity
            - --timeout=5m
          {{- include "ublk-crypt.sidecar" . | nindent 10 }}
        # It only marks a claim. Kubelet then has that node's driver do the work.
        - name: resizer
          image: {{ .Values.sidecars.resizer | quote }}
          args:
            - --leader-election
            # A busy node must not lose the lease, since the resizer then exits.
            - --leader-election-lease-duration=2m
            - --leader-election-renew-deadline=90s
            - --leader-election-retry-period=20s
            - --handle-volume-inuse-error=false
          {{- include "ublk-crypt.sidecar" . | nindent 10 }}
        {{- if include "ublk-crypt.hasSnapshots" . }}
        - name: snapshotter
          image: {{ .Values.sidecars.snapshotter | quote }}
          args:
            - --node-deployment
            - --feature-gates=CSIVolumeGroupSnapshot=false
            - --timeout=5m
          {{- include "ublk-crypt.sidecar" . | nindent 10 }}
        {{- end }}
      volumes:
        - { name: socket, hostPath: { path: {{ $socketDir | quote }}, type: DirectoryOrCreate } }
        - { name: registration, hostPath: { path: "{{ .Values.kubeletDir }}/plugins_registry", type: Directory } }
        - { name: kubelet, hostPath: { path: {{ .Values.kubeletDir | quote }}, type: Directory } }
        - { name: dev, hostPath: { path: /dev, type: Directory } }
        - { name: modules, hostPath: { path: /lib/modules } }
        - { name: data, hostPath: { path: {{ .Values.dataDir | quote }}, type: DirectoryOrCreate } }
        - { name: runtime, hostPath: { path: /run/ublk-crypt-csi, type: DirectoryOrCreate } }
