apiVersion: v1
kind: Service
metadata:
  name: poolserve
spec:
  clusterIP: None # Headless: DNS returns every ready pod, for client-side load balancing.
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
    - {name: metrics, port: 9464, targetPort: metrics}
