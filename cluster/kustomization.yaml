# A standing Ray cluster and an MLflow server:  kubectl apply --server-side -k cluster
# Both read a Secret named s3. Set your image here, and your bucket in mlflow.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - mlflow.yaml
  - raycluster.yaml
images:
  - name: raytrain
    newName: raytrain
    newTag: 0.1.0
