# A gateway balances each request, where a Service alone would keep a gRPC client
# on one replica. The two kinds of route may not share a host name.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: kdtree
spec:
  parentRefs:
    - name: inference
  hostnames: [kimi.example.com]
  rules:
    # /metrics and /health stay inside the cluster.
    - matches:
        - path: {type: PathPrefix, value: /v1}
        - path: {type: Exact, value: /tokenize}
        - path: {type: Exact, value: /detokenize}
      # No limit: an answer can stream for many minutes.
      timeouts:
        request: 0s
      backendRefs:
        - {name: kdtree, port: 8000}
---
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata:
  name: kdtree
spec:
  parentRefs:
    - name: inference
  hostnames: [kimi-grpc.example.com]
  rules:
    - matches:
        - method: {service: kdtree.v1.Inference}
      backendRefs:
        - {name: kdtree, port: 50051}
