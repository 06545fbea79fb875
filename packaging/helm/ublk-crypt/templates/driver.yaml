apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: ublk-crypt
spec:
  attachRequired: false
  # This is how the driver knows an inline volume.
  podInfoOnMount: true
  storageCapacity: true
  fsGroupPolicy: File
  volumeLifecycleModes: [Persistent, Ephemeral]
