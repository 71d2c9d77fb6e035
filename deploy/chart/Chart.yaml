apiVersion: v2
name: runyard
description: A Runyard scheduler that runs jobs as pods in its own namespace
type: application
version: 0.1.0
kubeVersion: ">=1.29.0-0"
