apiVersion: v1
kind: Namespace
metadata:
  name: aenv
  labels:
    # For the nodes. The gateways and the schedulers meet the restricted standard.
    pod-security.kubernetes.io/enforce: privileged
---
# Only gateways take connections from outside. Nodes read snapshots from each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: internal
spec:
  podSelector:
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [scheduler, node]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [gateway, scheduler, node]}
