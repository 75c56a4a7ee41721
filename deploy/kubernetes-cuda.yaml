# Single servers on NVIDIA GPUs, behind one Service. Never run on a cluster; see docs/clusters.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vlm-server
spec:
  replicas: 2
  progressDeadlineSeconds: 2400
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # an extra pod would wait for a spare device
  selector:
    matchLabels: {app: vlm-server}
  template:
    metadata:
      labels: {app: vlm-server}
    spec:
      enableServiceLinks: false # otherwise Kubernetes sets VLM_SERVER_PORT to tcp://...
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45 # covers the preStop sleep and --shutdown-timeout
      securityContext: {runAsNonRoot: true, runAsUser: 10001}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: server
          image: vlm-server:cuda # the Dockerfile's cuda target, in your registry
          args:
            - Qwen/Qwen3-VL-8B-Instruct
          env:
            - name: VLM_SERVER_API_KEY
              valueFrom:
                secretKeyRef: {name: vlm-server, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {nvidia.com/gpu: 1, memory: 32Gi} # a GPU for each rank
          startupProbe: # half an hour, to download the model
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          lifecycle:
            preStop: # the Service still sends requests for a moment after the pod is told to stop
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: cache # a PersistentVolumeClaim would save each new pod the download
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: vlm-server
spec:
  selector: {app: vlm-server}
  sessionAffinity: ClientIP # a client returns to the pod that has its pictures
  ports:
    - {name: http, port: 8000, targetPort: http}
