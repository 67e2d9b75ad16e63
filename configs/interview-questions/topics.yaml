# Each subject's topics. The subjects' names are looked for in documents too.
subjects:
  Python: [Python data structures, Generators, Decorators, Context managers, asyncio, Type hints, The GIL, pytest]
  JavaScript: [Closures, The event loop, Promises, Prototypes, ES modules, The DOM]
  TypeScript: [Type narrowing, TypeScript generics, Mapped types, Structural typing, Declaration files]
  React: [Hooks, State management, Reconciliation, React context, Rendering performance, Server components]
  Vue: [Reactivity, Composition API, Slots, Component lifecycle, Pinia]
  Java: [Java collections, Java generics, Java concurrency, Garbage collection, Streams, Class loading]
  Go: [Goroutines, Channels, Go interfaces, Slices and maps, Error values, Context cancellation]
  Rust: [Ownership, Lifetimes, Traits, Result and Option, Async Rust, Unsafe code]
  C++: [RAII, Move semantics, Templates, Smart pointers, The standard library, The memory model]
  SQL: [Joins, Indexes, Transactions, Window functions, Query plans, Normalisation]
  Backend: [API design, Caching, Message queues, Authentication, Data modelling, Observability]
  Frontend: [CSS layout, Accessibility, Browser rendering, Bundling, Web security, Page speed]
  DevOps: [Containers, Kubernetes, CI/CD, Infrastructure as code, Monitoring, Incident response]
  Machine learning: [Overfitting, Feature engineering, Model evaluation, Gradient descent, Transformers]
  System design: [Load balancing, Replication, Sharding, Consistency, Rate limiting, Idempotency]

# Further skills to look for in documents.
skills: [
  Airflow, Android, Angular, Ansible, AWS, Azure, "C#", Cassandra, Celery, CI/CD, CSS, Django, Docker,
  Elasticsearch, FastAPI, Flask, Flink, Flutter, GCP, Git, GraphQL, gRPC, Hadoop, HTML, iOS, Kafka, Kotlin,
  Kubernetes, LangChain, LangGraph, Linux, LLM, Microservices, MongoDB, MySQL, .NET, Next.js, Nginx, Node.js,
  NumPy, OAuth, pandas, PHP, PostgreSQL, Prometheus, PyTorch, RabbitMQ, RAG, Rails, Redis, REST, Ruby, Scala,
  Spark, Spring, Swift, Temporal, TensorFlow, Terraform, Webpack,
  分布式, 微服务, 高并发, 机器学习, 消息队列, 系统设计, 性能优化,
]

# Names that are also everyday words, and so count only when written exactly like this.
exact_case: [Go, React, REST, RAG, Rails, Rust, Spark, Spring, Swift, Temporal]

aliases: {golang: Go, js: JavaScript, ts: TypeScript, cpp: C++, k8s: Kubernetes, postgres: PostgreSQL,
          前端: Frontend, 后端: Backend}

# For a subject that isn't listed above.
facets: [fundamentals, tooling, testing, debugging, performance, design]
