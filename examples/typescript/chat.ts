// Streams a chat under a deadline, cancels a second one, and reads why a third is refused.
//
// Usage: node build/chat.js HOST:PORT
import { credentials, status, type ServiceError } from "@grpc/grpc-js";
import { ErrorInfo } from "./gen/google/rpc/error_info.js";
import { Status } from "./gen/google/rpc/status.js";
import {
  GenerateRequest,
  InferenceServiceClient,
  type GenerateStreamResponse,
} from "./gen/tokenloom/v1/inference.js";

const client = new InferenceServiceClient(process.argv[2], credentials.createInsecure());

function ask(content: string, maxTokens: number) {
  const request = GenerateRequest.create({
    prompt: { chat: { messages: [{ role: "user", content }] } },
    sampling: { temperature: 0 },
    stopping: { maxTokens },
  });
  return client.generateStream(request, { deadline: Date.now() + 60_000 });
}

function errorInfo(error: ServiceError): ErrorInfo | undefined {
  const detail = error.metadata
    .get("grpc-status-details-bin")
    .flatMap((bytes) => Status.decode(bytes as Buffer).details)
    .find(({ typeUrl }) => typeUrl.endsWith("/google.rpc.ErrorInfo"));
  return detail && ErrorInfo.decode(detail.value);
}

const answer: AsyncIterable<GenerateStreamResponse> = ask("What is the capital of France?", 30);
for await (const message of answer) {
  for (const choice of message.choices) process.stdout.write(choice.text);
}
console.log();

// Cancelling the call stops the model's work too. Leaving the loop alone would not.
const story = ask("Tell me a long story.", 2000);
try {
  for await (const _ of story) story.cancel();
} catch (error) {
  console.log("story:", status[(error as ServiceError).code]);
}

try {
  await ask("No tokens, please.", 0).toArray();
} catch (error) {
  const info = errorInfo(error as ServiceError);
  console.log("refused:", info?.reason, info?.metadata.field);
}
client.close();
