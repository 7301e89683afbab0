# Name your image here, make the secret `aenv` as docs/deployment.md shows, and run `kubectl apply --kustomize` on this folder.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: aenv
images:
  - name: aenv
    newName: aenv
    newTag: 0.1.0
resources:
  - namespace.yaml
  - rbac.yaml
  - gateway.yaml
  - scheduler.yaml
  - node.yaml
