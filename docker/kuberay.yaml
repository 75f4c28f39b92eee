# A Ray cluster whose head also runs the server. It needs the KubeRay operator, 1.6 or newer.
# Build the image with --build-arg EXTRAS=ray, and give the pipeline `cluster: {ray: auto}`.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: stagewise
  annotations: {ray.io/overwrite-container-cmd: "true"}
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # No replica runs here: the cores are the dispatcher's.
      include-dashboard: "false"
      metrics-export-port: "8090"  # KubeRay's choice, 8080, is the server's HTTP port.
    template:
      metadata:
        labels: {stagewise/role: server}
      spec:
        # The Service would otherwise set STAGEWISE_PORT to tcp://ADDRESS:50051.
        enableServiceLinks: false
        terminationGracePeriodSeconds: 35
        securityContext: &unprivileged
          runAsNonRoot: true
          fsGroup: 10001
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: server
            image: &image stagewise:0.1.0  # Yours, with your pipeline in /pipelines.
            # A pipeline that the cluster cannot hold fails at once, so wait for the nodes.
            command: [/bin/bash, -c]
            args:
              - |
                ulimit -n 65536
                eval "$KUBERAY_GEN_RAY_START_CMD" &
                until python3 -c '
                import os, sys, ray
                ray.init("auto")
                sys.exit(sum(node["Alive"] for node in ray.nodes()) <= int(os.environ["NODES"]))
                ' 2>/dev/null; do sleep 2; done
                exec stagewise serve
            env:
              - {name: NODES, value: "2"}  # The sum of minReplicas below.
              - {name: STAGEWISE_REST_PORT, value: "8000"}
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: grpc, containerPort: 50051}
              - {name: rest, containerPort: 8000}
              - {name: http, containerPort: 8080}
              - {name: metrics, containerPort: 8090}
            resources:
              requests: {cpu: "2", memory: 4Gi}
              limits: {cpu: "2", memory: 4Gi}
            # KubeRay's own probes need the dashboard and wget, which the image has not.
            readinessProbe:
              grpc: {port: 50051}
              periodSeconds: 5
              timeoutSeconds: 3
            livenessProbe:
              tcpSocket: {port: 6379}
              initialDelaySeconds: 60
              failureThreshold: 6
  workerGroupSpecs:
    - groupName: cpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 8
      rayStartParams:
        node-manager-port: "6380"
      template:
        spec:
          enableServiceLinks: false
          securityContext: *unprivileged
          containers:
            - name: node
              image: *image
              command: [/bin/bash, -c]
              args: ['ulimit -n 65536; eval "$KUBERAY_GEN_RAY_START_CMD"']
              env:
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              resources:
                requests: {cpu: "4", memory: 8Gi}
                limits: {cpu: "4", memory: 8Gi}
              readinessProbe:
                tcpSocket: {port: 6380}
              livenessProbe:
                tcpSocket: {port: 6380}
                initialDelaySeconds: 60
                failureThreshold: 6
---
apiVersion: v1
kind: Service
metadata:
  name: stagewise
spec:
  selector: {ray.io/cluster: stagewise, stagewise/role: server}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    - {name: rest, port: 8000, targetPort: rest, appProtocol: http}
    - {name: http, port: 8080, targetPort: http}
