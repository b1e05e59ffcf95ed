# tokend beside a frontend, here vLLM, over a unix socket. For Kubernetes 1.29 or later.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: frontend
  labels: { app.kubernetes.io/name: frontend }
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: frontend }
  template:
    metadata:
      labels: { app.kubernetes.io/name: frontend }
    spec:
      securityContext:
        # The sockets belong to tokend's group, with mode 660. This lets the frontend in, as any user.
        supplementalGroups: [10001]
      initContainers:
        - name: tokend
          # A native sidecar: it starts before the frontend, and stops after the frontend has.
          restartPolicy: Always
          image: registry.example.com/tokend:0.2.0
          # A pod is not ready while any of its containers is down or fails a probe, and vLLM does not need
          # this one. So it has no probes, and it restarts tokend itself. tokend replaces its stuck workers.
          command:
            - sh
            - -c
            - |
              trap 'kill $! && wait; exit 0' TERM
              while :; do
                tokend "$@" & wait $!
                sleep 1 & wait $!
              done
            - sh
          args:
            - serve
            # Add @COMMIT, so that pods started on different days have the same files.
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --listen=unix:/run/tokend/grpc.sock
            - --http=unix:/run/tokend/http.sock
            # Only health and metrics can be reached from outside the pod.
            - --monitor=0.0.0.0:8081
            - --drain-timeout=5
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: tokend, key: hf-token, optional: true }
          ports:
            - { name: tokend-monitor, containerPort: 8081 }
          # The CPU limit sets the number of workers. Without it, there is one for each core of the node.
          resources:
            requests: { cpu: "2", memory: 2Gi }
            limits: { cpu: "2", memory: 2Gi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: tokend-sockets, mountPath: /run/tokend }
            - { name: tokend-tmp, mountPath: /tmp }
      containers:
        - name: vllm
          # vLLM's image, after `pip install ./client ./plugin`. See docs/vllm.md.
          image: registry.example.com/vllm-with-tokend:0.36.0
          command: [vllm, serve]
          # The same model as tokend's. Its @COMMIT is --revision here.
          args: [HuggingFaceTB/SmolLM2-135M-Instruct, --tokenizer-mode=tokend, --port=8000]
          env:
            # The plugin and the `tokend` command read this. Any other frontend gives it to Client().
            - { name: TOKEND_ADDRESS, value: "unix:/run/tokend/grpc.sock" }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            limits: { nvidia.com/gpu: "1" }
          readinessProbe:
            httpGet: { path: /health, port: http }
          volumeMounts:
            # The whole folder, never a subPath: each worker has a socket, and restarts replace them.
            - { name: tokend-sockets, mountPath: /run/tokend }
      volumes:
        - name: tokend-sockets
          emptyDir: { medium: Memory, sizeLimit: 1Mi }
        - name: tokend-tmp
          emptyDir: { medium: Memory, sizeLimit: 256Mi }
