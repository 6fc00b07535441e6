apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: poolserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: poolserve}
