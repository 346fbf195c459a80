# kubectl create secret generic quire --from-literal=api-key=KEY
# kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: quire
spec:
  replicas: 1
  selector:
    matchLabels: {app: quire}
  template:
    metadata:
      labels: {app: quire}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 140  # more than the preStop sleep and --shutdown-timeout together
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: quire
          image: quire  # built from the Dockerfile; put your registry before the name
          args:
            - HuggingFaceTB/SmolLM2-360M-Instruct
            - --shutdown-timeout=120
            - --max-num-queued-reqs=2048
            - --disable-access-log-for-endpoints=/health,/metrics
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: quire, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          # Connections are refused until the model has loaded.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
          lifecycle:
            preStop:
              sleep: {seconds: 10}  # for the Service to stop sending requests before they are refused
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - name: cache
          emptyDir: {}  # a persistent volume saves the download at each start
---
apiVersion: v1
kind: Service
metadata:
  name: quire
spec:
  selector: {app: quire}
  ports:
    - {name: http, port: 80, targetPort: http}
