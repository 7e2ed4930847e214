# Values for Dagster's Helm chart, version 1.13.27. Each run is a Kubernetes job with one GPU.
# The secret `quant-pipeline` holds QUANT_PIPELINE_STORE, QUANT_PIPELINE_WATCHLIST, the AWS
# variables and, if they are used, HF_TOKEN and QUANT_PIPELINE_WEBHOOK.

dagster-user-deployments:
  enabled: true
  deployments:
    - name: quant-pipeline
      image:
        repository: registry.example.com/quant-pipeline
        tag: "0.1.0"
        pullPolicy: IfNotPresent
      dagsterApiGrpcArgs: [--module-name, quant_pipeline.definitions]
      port: 3030
      # Sensors run in this pod, and it needs no GPU. Runs inherit its image and secret.
      envSecrets:
        - name: quant-pipeline
      includeConfigInLaunchedRuns:
        enabled: true

runLauncher:
  type: K8sRunLauncher
  config:
    k8sRunLauncher:
      runK8sConfig:
        containerConfig:
          resources:
            # For `tp: N`, ask for N GPUs.
            requests: { cpu: "8", memory: 64Gi, ephemeral-storage: 500Gi, nvidia.com/gpu: 1 }
            limits: { memory: 64Gi, nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: shared-memory, mountPath: /dev/shm }
        podSpecConfig:
          volumes:
            # The source model and the work in progress. All that matters is also on S3.
            - { name: data, emptyDir: {} }
            - { name: shared-memory, emptyDir: { medium: Memory } }
          tolerations:
            - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
        podTemplateSpecMetadata:
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        jobSpecConfig:
          ttlSecondsAfterFinished: 86400

# Set both of these to the number of GPUs that the pipeline may take.
concurrency:
  enabled: true
  runs:
    maxConcurrentRuns: 4
  pools:
    defaultLimit: 4
    granularity: op

dagsterDaemon:
  runMonitoring:
    enabled: true
    # A new GPU node has to boot and pull the image.
    startTimeoutSeconds: 3600

postgresql:
  # SQLAlchemy 2.1 would otherwise look for another driver than the one that Dagster installs.
  postgresqlScheme: postgresql+psycopg2

telemetry:
  enabled: false
