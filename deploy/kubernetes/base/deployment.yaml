apiVersion: apps/v1
kind: Deployment
metadata:
  name: poolserve
spec:
  # The autoscaler owns the number of replicas.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      # The Service's name would otherwise add POOLSERVE_* variables, which are the server's flags.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40 # Covers the preStop delay plus --grace-seconds.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: poolserve}
      containers:
        - name: poolserve
          image: poolserve
          env:
            - {name: POOLSERVE_INSECURE, value: "true"}
            - {name: POOLSERVE_THREADS, value: "2"}
            - {name: POOLSERVE_MAX_SHARED_BYTES, value: "0"} # Clients are in other pods.
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
          lifecycle:
            # Keeps serving until this pod's DNS record has expired.
            preStop:
              exec: {command: [sleep, "10"]}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 64Mi}
