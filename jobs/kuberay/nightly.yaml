# Embeds every night, on a cluster that exists only for that. docs/cluster.md has the steps.
# RayCronJob needs KubeRay 1.6 with the RayCronJob feature gate. Replace every value that starts with REPLACE.
apiVersion: ray.io/v1
kind: RayCronJob
metadata:
  name: shardsage-nightly
spec:
  schedule: "0 3 * * *"
  jobTemplate:
    entrypoint: >-
      sh -c 'python jobs/embed.py s3://REPLACE/job.yaml --run-id "$(date -u +%F)" --since LATEST'
    backoffLimit: 2  # a retry goes on where the last try stopped
    activeDeadlineSeconds: 72000
    shutdownAfterJobFinishes: true
    ttlSecondsAfterFinished: 600
    rayClusterSpec:
      rayVersion: "2.61.0"
      authOptions: {mode: token}
      enableInTreeAutoscaling: true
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
        - groupName: cpu
          replicas: 0  # the job's cluster.cpus asks for them
          minReplicas: 0
          maxReplicas: 16
          rayStartParams: {}
          template:
            spec:
              serviceAccountName: REPLACE-with-an-account-that-may-use-the-bucket
              containers:
                - name: ray-worker
                  image: REPLACE-with-your-image
                  resources: {limits: {cpu: "16", memory: 96Gi, ephemeral-storage: 400Gi}}
                  env:
                    - name: SHARDSAGE_DISK_BYTES  # so that the cache of shards stays within the limit
                      valueFrom: {resourceFieldRef: {resource: limits.ephemeral-storage}}
