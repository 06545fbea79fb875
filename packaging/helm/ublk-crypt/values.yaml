# docs/kubernetes.md explains these.
image:
  repository: localhost/ublk-crypt-csi
  # The chart's appVersion by default.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

sidecars:
  registrar: registry.k8s.io/sig-storage/csi-node-driver-registrar:v2.18.0
  provisioner: registry.k8s.io/sig-storage/csi-provisioner:v6.4.1
  resizer: registry.k8s.io/sig-storage/csi-resizer:v2.3.1
  # Runs only if the cluster has the VolumeSnapshot API.
  snapshotter: registry.k8s.io/sig-storage/csi-snapshotter:v8.7.1

dataDir: /var/lib/ublk-crypt/csi
kubeletDir: /var/lib/kubelet
# Kubelet evicts pods when less than 15% of its disk is free. Use 0 for a disk that is only ours.
keepFreePercent: 15
maxInlineSize: 10Gi
kdfMemoryMiB: 64
# 0 turns metrics off.
metricsPort: 9809
# "[::]" for IPv6.
metricsHost: 0.0.0.0

storageClass:
  create: true
  name: ublk-crypt
  default: false
  reclaimPolicy: Delete
  mountOptions: []
  parameters: {}
  secretName: ${pvc.name}
  secretNamespace: ${pvc.namespace}

nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
# For the driver's container. A volume's own processes run outside it.
resources: {}
