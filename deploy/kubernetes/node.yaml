# A node takes its whole host, and Kubernetes does not count its sandboxes: label hosts that run nothing else.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: node
spec:
  # Replacing a node's pod moves all its sandboxes, so the operator chooses when.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {app.kubernetes.io/component: node}
  template:
    metadata:
      labels: {app.kubernetes.io/name: aenv, app.kubernetes.io/component: node}
    spec:
      # Otherwise the service would set variables that begin with AENV_.
      enableServiceLinks: false
      serviceAccountName: no-rights
      nodeSelector: {aenv/node: "true"}
      # On SIGTERM a node waits until its sandboxes have been moved.
      terminationGracePeriodSeconds: 600
      containers:
        - name: node
          image: aenv
          args: [serve, --role, node]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: AENV_ADVERTISE, value: "$(POD_IP):8000"}
            - name: AENV_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: AENV_DATABASE
              valueFrom:
                secretKeyRef: {name: aenv, key: AENV_DATABASE}
            # With these two, a node joins by way of the gateways, and does not connect to the database.
            - name: AENV_GATEWAY
              valueFrom:
                secretKeyRef: {name: aenv, key: AENV_GATEWAY, optional: true}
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
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            privileged: true
          # The default is in /dev, which is the host's.
          terminationMessagePath: /run/termination-log
          volumeMounts:
            - {name: home, mountPath: /var/lib/aenv}
            - {name: devices, mountPath: /dev}
            - {name: modules, mountPath: /lib/modules, readOnly: true}
      volumes:
        - {name: home, hostPath: {path: /var/lib/aenv-node, type: DirectoryOrCreate}}
        # Loop and ublk devices appear only in the host's.
        - {name: devices, hostPath: {path: /dev}}
        - {name: modules, hostPath: {path: /lib/modules}}
