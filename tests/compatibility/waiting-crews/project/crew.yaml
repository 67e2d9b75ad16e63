policy: {approval_timeout_seconds: 315360000}
