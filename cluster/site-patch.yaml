# An example for `raytrain k8s --patch`: a node pool, a network device and a volume for the data cache.
spec:
  rayClusterSpec:
    workerGroupSpecs:
      - groupName: workers
        template:
          spec:
            nodeSelector: {karpenter.sh/nodepool: gpus}
            containers:
              - name: ray-worker
                env:
                  - {name: RAYTRAIN_CACHE_DIR, value: /cache}
                resources:
                  limits: {vpc.amazonaws.com/efa: "1"}
                volumeMounts:
                  - {name: cache, mountPath: /cache}
            volumes:
              - name: cache
                emptyDir: {sizeLimit: 25Gi}
