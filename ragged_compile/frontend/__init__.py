"""Takes each call to Dynamo, and each of Dynamo's graphs through the passes to a runner."""
