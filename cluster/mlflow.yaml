# An MLflow server at http://mlflow:5000. Runs are in SQLite on a volume. Artifacts are on S3, through the server.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mlflow
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
spec:
  replicas: 1
  strategy: {type: Recreate}  # SQLite has one writer.
  selector:
    matchLabels: {app.kubernetes.io/name: mlflow}
  template:
    metadata:
      labels: {app.kubernetes.io/name: mlflow}
    spec:
      enableServiceLinks: false  # They would set MLFLOW_PORT, which MLflow reads as its own option.
      securityContext: {fsGroup: 1000, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: mlflow
          image: raytrain:0.1.0
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          command: [mlflow, server]
          args:
            - --backend-store-uri=sqlite:////var/lib/mlflow/mlflow.db
            - --artifacts-destination=s3://my-bucket/mlflow
            - --host=0.0.0.0
            - --port=5000
            - --workers=1
            # Any other host name gets a 403. From another namespace, add mlflow.NAMESPACE:5000.
            - --allowed-hosts=mlflow:5000,localhost:*,127.0.0.1:*
          env:
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
            - {name: MLFLOW_DISABLE_TELEMETRY, value: "true"}
          envFrom:
            - secretRef: {name: s3}
          ports:
            - {name: http, containerPort: 5000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 2Gi}
          volumeMounts:
            - {name: database, mountPath: /var/lib/mlflow}
      volumes:
        - name: database
          persistentVolumeClaim: {claimName: mlflow}
---
apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  selector: {app.kubernetes.io/name: mlflow}
  ports:
    - {name: http, port: 5000, targetPort: http}
