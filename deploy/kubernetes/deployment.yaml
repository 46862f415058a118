apiVersion: apps/v1
kind: Deployment
metadata:
  name: kdtree
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: kdtree
  # A replica takes a whole machine, so an update asks for no spare one.
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  progressDeadlineSeconds: 3600
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kdtree
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 150
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: kdtree
          image: kdtree
          args: [--config=/etc/kdtree/kdtree.conf]
          ports:
            - name: http
              containerPort: 8000
            - name: grpc
              containerPort: 50051
          resources:
            requests:
              cpu: "16"
              memory: 256Gi
            limits:
              nvidia.com/gpu: 8
          # 40 minutes to load, which is more than the server's startup-timeout.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 480
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # The server refuses new requests from SIGTERM on, so the gateway gets
          # time to drop it first.
          lifecycle:
            preStop:
              sleep: {seconds: 10}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/kdtree, readOnly: true}
            - {name: keys, mountPath: /run/secrets/kdtree, readOnly: true}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: kdtree}
        - name: keys
          secret: {secretName: kdtree-api-keys}
        - name: models
          persistentVolumeClaim: {claimName: kdtree-models, readOnly: true}
        # NCCL needs more than a container's 64 MiB.
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
        - name: tmp
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kdtree
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: kdtree
