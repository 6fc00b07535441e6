apiVersion: apps/v1
kind: Deployment
metadata:
  name: poolserve
spec:
  # There may be no spare GPU for an extra pod during an update.
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: poolserve
          env:
            - {name: POOLSERVE_DEVICE, value: cuda} # A pod with no usable GPU exits.
          resources:
            limits: {nvidia.com/gpu: 1}
