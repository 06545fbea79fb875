{{- with .Values.storageClass }}
{{- if .create }}
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ .name | quote }}
  annotations:
    storageclass.kubernetes.io/is-default-class: {{ .default | quote }}
provisioner: ublk-crypt
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
reclaimPolicy: {{ .reclaimPolicy | quote }}
mountOptions: {{ toJson .mountOptions }}
parameters:
  {{- range list "stage" "publish" }}
  csi.storage.k8s.io/node-{{ . }}-secret-name: {{ $.Values.storageClass.secretName | quote }}
  csi.storage.k8s.io/node-{{ . }}-secret-namespace: {{ $.Values.storageClass.secretNamespace | quote }}
  {{- end }}
  {{- range $name, $value := .parameters }}
  {{ $name | quote }}: {{ $value | quote }}
  {{- end }}
{{- if include "ublk-crypt.hasSnapshots" $ }}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: {{ .name | quote }}
driver: ublk-crypt
deletionPolicy: {{ .reclaimPolicy | quote }}
{{- end }}
{{- end }}
{{- end }}
