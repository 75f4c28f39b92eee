apiVersion: v1
kind: Service
metadata:
  name: stagewise
  labels: {app.kubernetes.io/name: stagewise}
spec:
  selector: {app.kubernetes.io/name: stagewise}
  # A ticket or a session is known only to the pod that has it.
  sessionAffinity: ClientIP
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    - {name: rest, port: 8000, targetPort: rest, appProtocol: http}
    - {name: http, port: 8080, targetPort: http}
