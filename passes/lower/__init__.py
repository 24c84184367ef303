"""The passes that turn Dynamo's graph into a pure ATen graph, with one spelling for each op."""
