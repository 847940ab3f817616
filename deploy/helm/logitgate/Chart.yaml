apiVersion: v2
name: logitgate
description: A vLLM server that judges each request, answer and tool call.
type: application
version: 0.1.0
kubeVersion: ">=1.27.0-0"
