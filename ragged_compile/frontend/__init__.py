"""Private. Takes calls to Dynamo, and Dynamo's graphs through the passes to a runner."""
