{{- define "ublk-crypt.hasSnapshots" -}}
{{- if .Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1" }}true{{ end -}}
{{- end -}}

{{- /* What every sidecar has. It needs no capability: it is root, and root owns the socket. */ -}}
{{- define "ublk-crypt.sidecar" -}}
env:
  - { name: NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
  - { name: NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
  - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
securityContext:
  runAsUser: 0
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
  seLinuxOptions: { type: spc_t }
volumeMounts:
  - { name: socket, mountPath: /run/csi }
{{- end -}}
