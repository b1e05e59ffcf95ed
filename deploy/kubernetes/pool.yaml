# A pool of replicas. Clients call dns:///tokend.NAMESPACE.svc.cluster.local:50051.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokend
  labels: { app.kubernetes.io/name: tokend }
spec:
  # The autoscaler owns the number of replicas.
  selector:
    matchLabels: { app.kubernetes.io/name: tokend }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 25% }
  # Cluster DNS may cache for 30 s. Clients must learn of a new pod before an old one leaves.
  minReadySeconds: 30
  template:
    metadata:
      labels: { app.kubernetes.io/name: tokend }
    spec:
      automountServiceAccountToken: false
      # These would be variables named TOKEND_*, like the server's settings.
      enableServiceLinks: false
      # More than --drain-delay and --drain-timeout together.
      terminationGracePeriodSeconds: 40
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: tokend }
      containers:
        - name: tokend
          image: registry.example.com/tokend:0.2.0
          args:
            - serve
            # Add @COMMIT, so that replicas started on different days have the same files.
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --listen=0.0.0.0:50051
            - --http=0.0.0.0:8080
            - --monitor=0.0.0.0:8081
            # Goes on serving until the Services and proxies have dropped the pod.
            - --drain-delay=10
            - --drain-timeout=20
            # gRPC clients look the name up again only when a connection ends.
            - --max-connection-age=60
          env:
            - name: TOKEND_TOKEN
              valueFrom:
                secretKeyRef: { name: tokend, key: token, optional: true }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: tokend, key: hf-token, optional: true }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: http, containerPort: 8080 }
            - { name: tokend-monitor, containerPort: 8081 }
          # The CPU limit sets the number of workers, and is what tokend_saturation is a share of.
          resources:
            requests: { cpu: "2", memory: 2Gi }
            limits: { cpu: "2", memory: 2Gi }
          startupProbe:
            httpGet: { path: /readyz, port: tokend-monitor }
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /readyz, port: tokend-monitor }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
          # Patient, since the supervisor replaces a frozen worker by itself.
          livenessProbe:
            httpGet: { path: /healthz, port: tokend-monitor }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: tmp
          emptyDir: { medium: Memory, sizeLimit: 256Mi }
---
# Headless: the name gives every ready pod. One virtual address would tie a gRPC connection to one pod.
apiVersion: v1
kind: Service
metadata:
  name: tokend
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: tokend }
  ports:
    - { name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c }
---
apiVersion: v1
kind: Service
metadata:
  name: tokend-http
spec:
  selector: { app.kubernetes.io/name: tokend }
  ports:
    - { name: http, port: 8080, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokend
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: tokend }
---
# Needs a metrics adapter that serves tokend_saturation: see ../prometheus/adapter.yml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tokend
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: tokend }
  minReplicas: 3
  maxReplicas: 30
  metrics:
    - type: Pods
      pods:
        metric: { name: tokend_saturation }
        target: { type: AverageValue, averageValue: 600m }
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 300
      policies:
        - { type: Percent, value: 25, periodSeconds: 60 }
