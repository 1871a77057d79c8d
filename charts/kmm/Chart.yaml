apiVersion: v2
name: kmm
description: Loads, serves and safely upgrades out-of-tree kernel modules
type: application
version: 0.2.0
appVersion: 0.2.0
# ValidatingAdmissionPolicy is stable from 1.30.
kubeVersion: ">=1.30.0-0"
