# Gateways and nodes never call Kubernetes.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: no-rights
automountServiceAccountToken: false
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: scheduler
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: list-pods
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: scheduler
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: list-pods}
subjects:
  - {kind: ServiceAccount, name: scheduler}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: aenv-list-nodes
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: aenv-scheduler
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: aenv-list-nodes}
subjects:
  - {kind: ServiceAccount, name: scheduler}
