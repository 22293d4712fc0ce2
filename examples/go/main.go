// Streams a chat under a deadline, cancels a second one, and reads why a third is refused.
//
// Usage: chat HOST:PORT
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "tokenloom/gen/tokenloom/v1"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: chat HOST:PORT")
	}
	conn, err := grpc.Dial(os.Args[1], grpc.WithInsecure())
	check(err)
	defer conn.Close()
	client := pb.NewInferenceServiceClient(conn)
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	stream, err := client.GenerateStream(ctx, ask("What is the capital of France?", 30))
	check(err)
	for {
		message, err := stream.Recv()
		if err == io.EOF {
			break
		}
		check(err)
		for _, choice := range message.Choices {
			fmt.Print(choice.Text)
		}
	}
	fmt.Println()

	// Cancelling the context stops the model's work too.
	storyCtx, stop := context.WithCancel(ctx)
	story, err := client.GenerateStream(storyCtx, ask("Tell me a long story.", 2000))
	check(err)
	_, err = story.Recv()
	check(err)
	stop()
	for err == nil {
		_, err = story.Recv()
	}
	fmt.Println("story:", status.Code(err))

	_, err = client.Generate(ctx, ask("No tokens, please.", 0))
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok {
			fmt.Println("refused:", info.Reason, info.Metadata["field"])
		}
	}
}

func ask(question string, maxTokens uint32) *pb.GenerateRequest {
	chat := &pb.Chat{Messages: []*pb.ChatMessage{{Role: "user", Content: question}}}
	return &pb.GenerateRequest{
		Prompt:   &pb.Prompt{Kind: &pb.Prompt_Chat{Chat: chat}},
		Sampling: &pb.Sampling{Temperature: proto.Float32(0)},
		Stopping: &pb.Stopping{MaxTokens: proto.Uint32(maxTokens)},
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
