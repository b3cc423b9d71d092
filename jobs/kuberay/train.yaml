# Trains once, with two GPU workers. Replace every value that starts with REPLACE.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  generateName: shardsage-train-
spec:
  entrypoint: python jobs/train.py s3://REPLACE/job.yaml --set cluster.gpus=2
  backoffLimit: 2  # a retry goes on from the last checkpoint
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          serviceAccountName: REPLACE-with-an-account-that-may-use-the-bucket
          containers:
            - name: ray-head
              image: REPLACE-with-your-image
              resources: {limits: {cpu: "2", memory: 8Gi}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: REPLACE-with-an-account-that-may-use-the-bucket
            containers:
              - name: ray-worker
                image: REPLACE-with-your-image
                resources: {limits: {cpu: "16", memory: 96Gi, ephemeral-storage: 400Gi, nvidia.com/gpu: "1"}}
                env:
                  - name: SHARDSAGE_DISK_BYTES  # so that the cache of shards stays within the limit
                    valueFrom: {resourceFieldRef: {resource: limits.ephemeral-storage}}
