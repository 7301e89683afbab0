import com.sun.net.httpserver.HttpServer;
import java.net.InetSocketAddress;
import java.util.ArrayList;
import java.util.List;

/** Counts requests. Each makes more garbage than the sandbox has memory. */
public class Counter {
    static final List<byte[]> kept = new ArrayList<>();
    static byte[] garbage;

    public static void main(String[] arguments) throws Exception {
        HttpServer server = HttpServer.create(new InetSocketAddress("127.0.0.1", 8080), 0);
        server.createContext("/", exchange -> {
            for (int turn = 0; turn < 2000; turn++) {
                garbage = new byte[1 << 20];
            }
            kept.add(new byte[8 << 20]);
            Runtime runtime = Runtime.getRuntime();
            byte[] answer = (kept.size() + " " + runtime.availableProcessors() + " " + (runtime.maxMemory() >> 20)).getBytes();
            exchange.sendResponseHeaders(200, answer.length);
            exchange.getResponseBody().write(answer);
            exchange.close();
        });
        server.start();
    }
}
