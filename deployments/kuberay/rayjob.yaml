# kubectl apply -f deployments/kuberay/rayjob.yaml
# Needs KubeRay 1.6 or newer, an image from the Dockerfile beside this file, and a ReadWriteMany claim `fvflow-runs`.
# A Secret `fvflow` may hold AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, HF_TOKEN, PREFECT_API_URL and
# PREFECT_API_AUTH_STRING.
apiVersion: v1
kind: ConfigMap
metadata:
  name: fvflow-config
data:
  run.yaml: |
    model_path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
    output_dir: /runs/wan2.1-t2v-1.3b
    ray_address: auto
    preprocess:
      input: s3://my-bucket/clips
      num_frames: 77
    train:
      max_train_steps: 2000
      nnodes: 4  # the head and the workers below
      nproc_per_node: 1
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: fvflow
spec:
  entrypoint: fvflow run /etc/fvflow/run.yaml
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # KubeRay generates it, and keeps it in a Secret
    headGroupSpec:
      rayStartParams: {}
      # The head works like any other node. Each has 1 GPU of 80 GB and 96 GB of host memory.
      template: &node
        metadata:
          labels:
            fvflow-job: fvflow
        spec:
          securityContext:
            runAsNonRoot: true
            fsGroup: 1000  # lets the image's user write to /runs, if the volume's driver sets ownership
          containers:
            - name: ray
              image: fastvideo-flows:0.3.0
              envFrom:
                - secretRef:
                    name: fvflow
                    optional: true
              resources:
                limits:
                  cpu: "16"
                  memory: 96Gi
                  nvidia.com/gpu: "1"
              volumeMounts:
                - name: config
                  mountPath: /etc/fvflow
                - name: runs
                  mountPath: /runs
          volumes:
            - name: config
              configMap:
                name: fvflow-config
            - name: runs
              persistentVolumeClaim:
                claimName: fvflow-runs
    workerGroupSpecs:
      - groupName: gpu
        replicas: 3
        minReplicas: 3
        maxReplicas: 3
        rayStartParams: {}
        template: *node
---
# Training's ranks talk without authentication, so only the job's own pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: fvflow
spec:
  podSelector: &own_pods
    matchLabels:
      fvflow-job: fvflow
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *own_pods
    - ports:
        - port: 8265  # Ray's dashboard, through which KubeRay submits the job. It asks for the token
