# Needs a Secret `kdtree-api-keys`, a PersistentVolumeClaim `kdtree-models` and a
# Gateway `inference`. See docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - routes.yaml
images:
  - name: kdtree
    newName: registry.example.com/kdtree
    newTag: 0.1.0
# The map's name carries a hash, so a change to the file replaces the pods.
configMapGenerator:
  - name: kdtree
    files:
      - kdtree.conf
