"""Single-model agents: questions and answers, the agent loop, and the strategies."""
