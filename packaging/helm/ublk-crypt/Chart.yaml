apiVersion: v2
name: ublk-crypt
description: Encrypted node-local volumes that outlive their driver
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.25.0-0"
