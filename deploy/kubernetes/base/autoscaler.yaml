apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: poolserve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: poolserve}
  minReplicas: 2
  maxReplicas: 8 # The default maximum number of connections of one client.
  metrics:
    - type: Resource
      resource:
        name: cpu
        # One worker can be saturated at little more than one of its two cores.
        target: {type: Utilization, averageUtilization: 40}
