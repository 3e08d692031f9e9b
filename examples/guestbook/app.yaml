# An ordinary application: nothing in it is special to Coracle.
apiVersion: v1
kind: ConfigMap
metadata: {name: guestbook}
data:
  index.cgi: |
    #!/bin/sh
    [ "$REQUEST_METHOD" != POST ] || echo "$(head -c 200)" >>/data/entries
    printf 'Content-Type: text/plain\r\n\r\nGuestbook, served by %s\n' "$(hostname)"
    tail -n 20 /data/entries 2>/dev/null
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: guestbook}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 100Mi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: guestbook}
spec:
  selector: {matchLabels: {app: guestbook}}
  template:
    metadata: {labels: {app: guestbook}}
    spec:
      terminationGracePeriodSeconds: 2
      containers:
        - name: web
          image: guestbook.test/busybox:1
          command: [httpd, -f, -p, "8080", -h, /www]
          resources: {requests: {cpu: 10m, memory: 8Mi}}
          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 2}
          volumeMounts:
            - {name: code, mountPath: /www/cgi-bin}
            - {name: data, mountPath: /data}
      volumes:
        - {name: code, configMap: {name: guestbook, defaultMode: 0755}}
        - {name: data, persistentVolumeClaim: {claimName: guestbook}}
---
apiVersion: v1
kind: Service
metadata: {name: guestbook}
spec:
  selector: {app: guestbook}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: guestbook}
spec:
  tls: [{hosts: [guestbook.test], secretName: guestbook}]
  rules:
    - host: guestbook.test
      http:
        paths:
          - {path: /, pathType: Prefix, backend: {service: {name: guestbook, port: {number: 80}}}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: guestbook}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: guestbook}
  minReplicas: 1
  maxReplicas: 3
  metrics:
    - {type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 80}}}
