# A standing cluster for `raytrain submit`. It has no GPU pods until a job asks for them, and at most 8.
# With a second kind of GPU, give each kind a group with its nodeSelector, and name the kind in its rayStartParams:
#   resources: "'{\"accelerator_type:H100\": 1}'"
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: raytrain
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300
    securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
  headGroupSpec:
    rayStartParams: {num-cpus: "0", num-gpus: "0"}
    template:
      metadata:
        annotations:
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
          karpenter.sh/do-not-disrupt: "true"
      spec:
        restartPolicy: Never
        terminationGracePeriodSeconds: 120
        securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
        affinity:
          nodeAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
              nodeSelectorTerms:
                - matchExpressions:
                    - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
                    - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
                    - {key: cloud.google.com/gke-spot, operator: NotIn, values: ["true"]}
                    - {key: cloud.google.com/gke-preemptible, operator: NotIn, values: ["true"]}
                    - {key: kubernetes.azure.com/scalesetpriority, operator: NotIn, values: [spot]}
        containers:
          - name: ray-head
            image: raytrain:0.1.0
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            env:
              - {name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000"}
              - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110"}
              - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "120"}
            envFrom:
              - secretRef: {name: s3}
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: workers
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {num-cpus: "3"}
      template:
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 120
          securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
            - {key: kubernetes.azure.com/scalesetpriority, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: raytrain:0.1.0
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              env:
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110"}
              envFrom:
                - secretRef: {name: s3}
              resources:
                requests: {cpu: "4", memory: 14Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "4", memory: 14Gi, nvidia.com/gpu: "1"}
