# One of them holds the lease, and the other stands by.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: scheduler
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: scheduler}
  template:
    metadata:
      labels: {app.kubernetes.io/name: aenv, app.kubernetes.io/component: scheduler}
    spec:
      # Otherwise the service would set variables that begin with AENV_.
      enableServiceLinks: false
      serviceAccountName: scheduler
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        fsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: aenv
          args: [serve, --role, scheduler, --node-pods, app.kubernetes.io/component=node]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: AENV_ADVERTISE, value: "$(POD_IP):8000"}
            - name: AENV_API_KEY
              valueFrom:
                secretKeyRef: {name: aenv, key: AENV_API_KEY}
            - name: AENV_DATABASE
              valueFrom:
                secretKeyRef: {name: aenv, key: AENV_DATABASE}
            - name: AENV_JOIN_TOKEN
              valueFrom:
                secretKeyRef: {name: aenv, key: AENV_JOIN_TOKEN, optional: true}
            - name: AENV_OBJECT_STORE
              valueFrom:
                secretKeyRef: {name: aenv, key: AENV_OBJECT_STORE}
            - name: AENV_S3_ENDPOINT
              valueFrom:
                secretKeyRef: {name: aenv, key: AENV_S3_ENDPOINT, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            tcpSocket: {port: http}
          resources:
            requests: {cpu: "1", memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /var/lib/aenv}
      volumes:
        - {name: home, emptyDir: {}}
