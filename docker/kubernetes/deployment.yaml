apiVersion: apps/v1
kind: Deployment
metadata:
  name: stagewise
  labels: {app.kubernetes.io/name: stagewise}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: stagewise}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stagewise}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      # The Service would otherwise set STAGEWISE_PORT to tcp://ADDRESS:50051.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The preStop pause, the server's 20 seconds of grace, and some to spare.
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: stagewise
          image: stagewise:0.1.0  # Yours, with your pipeline in /pipelines.
          env:
            - {name: STAGEWISE_REST_PORT, value: "8000"}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: rest, containerPort: 8000}
            - {name: http, containerPort: 8080}  # Read-only: metrics and the status page.
          resources:
            # The planner shares the CPU limit out among the workers.
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          startupProbe:  # Ten minutes to download, load and warm up.
            grpc: {port: 50051}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            grpc: {port: 50051}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:  # Slow to give up: the server replaces dead workers itself.
            grpc: {port: 50051}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12
          lifecycle:
            preStop:  # Keeps accepting until the Service has stopped sending.
              sleep: {seconds: 5}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
