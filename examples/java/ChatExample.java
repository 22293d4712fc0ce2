import com.google.protobuf.Any;
import io.grpc.Context;
import io.grpc.ManagedChannelBuilder;
import io.grpc.StatusRuntimeException;
import io.grpc.protobuf.StatusProto;
import java.util.concurrent.TimeUnit;
import tokenloom.rpc.ErrorInfo;
import tokenloom.v1.Chat;
import tokenloom.v1.ChatMessage;
import tokenloom.v1.GenerateRequest;
import tokenloom.v1.InferenceServiceGrpc;
import tokenloom.v1.Prompt;
import tokenloom.v1.Sampling;
import tokenloom.v1.Stopping;

/**
 * Streams a chat under a deadline, cancels a second one, and reads why a third is refused.
 *
 * <p>Usage: ChatExample HOST:PORT
 */
public final class ChatExample {
  public static void main(String[] args) throws Exception {
    var channel = ManagedChannelBuilder.forTarget(args[0]).usePlaintext().build();
    var client = InferenceServiceGrpc.newBlockingStub(channel).withDeadlineAfter(1, TimeUnit.MINUTES);

    client
        .generateStream(ask("What is the capital of France?", 30))
        .forEachRemaining(message -> message.getChoicesList().forEach(c -> System.out.print(c.getText())));
    System.out.println();

    // Cancelling the context stops the model's work too.
    try (var context = Context.current().withCancellation()) {
      var story = context.call(() -> client.generateStream(ask("Tell me a long story.", 2000)));
      story.next();
      context.cancel(null);
      story.forEachRemaining(message -> {});
    } catch (StatusRuntimeException error) {
      System.out.println("story: " + error.getStatus().getCode());
    }

    try {
      client.generate(ask("No tokens, please.", 0));
    } catch (StatusRuntimeException error) {
      for (Any detail : StatusProto.fromThrowable(error).getDetailsList()) {
        if (detail.is(ErrorInfo.class)) {
          var info = detail.unpack(ErrorInfo.class);
          System.out.println("refused: " + info.getReason() + " " + info.getMetadataMap().get("field"));
        }
      }
    }
    channel.shutdown();
  }

  private static GenerateRequest ask(String question, int maxTokens) {
    var message = ChatMessage.newBuilder().setRole("user").setContent(question);
    return GenerateRequest.newBuilder()
        .setPrompt(Prompt.newBuilder().setChat(Chat.newBuilder().addMessages(message)))
        .setSampling(Sampling.newBuilder().setTemperature(0))
        .setStopping(Stopping.newBuilder().setMaxTokens(maxTokens))
        .build();
  }
}
