apiVersion: v1
kind: Service
metadata:
  name: kdtree
  labels:
    app.kubernetes.io/name: kdtree
spec:
  selector:
    app.kubernetes.io/name: kdtree
  ports:
    - name: http
      port: 8000
      targetPort: http
    - name: grpc
      port: 50051
      targetPort: grpc
      appProtocol: kubernetes.io/h2c
