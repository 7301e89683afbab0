apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: aenv, app.kubernetes.io/component: gateway}
    spec:
      # Otherwise the service would set variables that begin with AENV_.
      enableServiceLinks: false
      serviceAccountName: no-rights
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        fsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: aenv
          args: [serve, --role, gateway]
          env:
            - name: AENV_DATABASE
              valueFrom:
                secretKeyRef: {name: aenv, key: AENV_DATABASE}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            tcpSocket: {port: http}
          resources:
            requests: {cpu: 500m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: aenv
spec:
  selector: {app.kubernetes.io/component: gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
