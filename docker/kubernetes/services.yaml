# What sets each service apart. What they share is in every-service.yaml.
# The Services are headless: DNS lists every ready pod, and the harness spreads its workers on them.
apiVersion: apps/v1
kind: Deployment
metadata: {name: connectivity, labels: {tier: service}}
spec:
  selector: {matchLabels: {app: connectivity}}
  template:
    metadata: {labels: {app: connectivity}}
    spec:
      containers: [{name: service, args: [connectivity, "--listen=0.0.0.0:50051"]}]
---
apiVersion: v1
kind: Service
metadata: {name: connectivity}
spec: {clusterIP: None, selector: {app: connectivity}, ports: [{name: grpc, port: 50051}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: features-static, labels: {tier: service}}
spec:
  selector: {matchLabels: {app: features-static}}
  template:
    metadata: {labels: {app: features-static}}
    spec:
      containers: [{name: service, args: [features, --family=static, "--listen=0.0.0.0:50051"]}]
---
apiVersion: v1
kind: Service
metadata: {name: features-static}
spec: {clusterIP: None, selector: {app: features-static}, ports: [{name: grpc, port: 50051}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: features-fourier, labels: {tier: service}}
spec:
  selector: {matchLabels: {app: features-fourier}}
  template:
    metadata: {labels: {app: features-fourier}}
    spec:
      containers: [{name: service, args: [features, --family=fourier, "--listen=0.0.0.0:50051"]}]
---
apiVersion: v1
kind: Service
metadata: {name: features-fourier}
spec: {clusterIP: None, selector: {app: features-fourier}, ports: [{name: grpc, port: 50051}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: features-graph, labels: {tier: service}}
spec:
  selector: {matchLabels: {app: features-graph}}
  template:
    metadata: {labels: {app: features-graph}}
    spec:
      containers: [{name: service, args: [features, --family=graph, "--listen=0.0.0.0:50051"]}]
---
apiVersion: v1
kind: Service
metadata: {name: features-graph}
spec: {clusterIP: None, selector: {app: features-graph}, ports: [{name: grpc, port: 50051}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: features-fuzzy, labels: {tier: service}}
spec:
  selector: {matchLabels: {app: features-fuzzy}}
  template:
    metadata: {labels: {app: features-fuzzy}}
    spec:
      containers: [{name: service, args: [features, --family=fuzzy, "--listen=0.0.0.0:50051"]}]
---
apiVersion: v1
kind: Service
metadata: {name: features-fuzzy}
spec: {clusterIP: None, selector: {app: features-fuzzy}, ports: [{name: grpc, port: 50051}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: features-dynamic, labels: {tier: service}}
spec:
  selector: {matchLabels: {app: features-dynamic}}
  template:
    metadata: {labels: {app: features-dynamic}}
    spec:
      containers: [{name: service, args: [features, --family=dynamic, "--listen=0.0.0.0:50051"]}]
---
apiVersion: v1
kind: Service
metadata: {name: features-dynamic}
spec: {clusterIP: None, selector: {app: features-dynamic}, ports: [{name: grpc, port: 50051}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: classification, labels: {tier: service}}
spec:
  selector: {matchLabels: {app: classification}}
  template:
    metadata: {labels: {app: classification}}
    spec:
      containers: [{name: service, args: [classification, "--listen=0.0.0.0:50051"]}]
---
apiVersion: v1
kind: Service
metadata: {name: classification}
spec: {clusterIP: None, selector: {app: classification}, ports: [{name: grpc, port: 50051}]}
