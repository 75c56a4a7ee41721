# Single servers on Trainium2, behind one Service. Never run on a cluster; see docs/clusters.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vlm-server
spec:
  replicas: 2
  progressDeadlineSeconds: 36600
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
        - {key: aws.amazon.com/neuron, operator: Exists, effect: NoSchedule}
      containers:
        - name: server
          image: vlm-server:neuron # the Dockerfile's neuron target, in your registry
          args:
            - Qwen/Qwen3-VL-8B-Thinking
            - --tensor-parallel-size=16
            - --vision-tensor-parallel-size=4
            - --max-num-seqs=16
          env:
            - name: VLM_SERVER_API_KEY
              valueFrom:
                secretKeyRef: {name: vlm-server, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "32", memory: 256Gi}
            limits: {aws.amazon.com/neuron: 4, memory: 256Gi} # four ranks on each chip
          startupProbe: # ten hours, to download the model and compile some 60 graphs
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 3600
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
        - name: cache # a PersistentVolumeClaim would save each new pod the download and the compiling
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
